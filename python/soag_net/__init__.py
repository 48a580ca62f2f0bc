"""The networks of the SoAG paper. Each takes `num_classes`, `pretrained` and the options of `ResNet`.

The SoAG ones also take those of `soag_resnet`. `load` opens a run that `soag train` wrote.
"""

from functools import partial as _partial

from .classifier import Classifier, load
from .networks import FirstOrderSoAG, ResNet, SEBlock, SORTBlock, soag_resnet
from .weights import network as _network

resnet20 = _partial(_network, "resnet20")
resnet32 = _partial(_network, "resnet32")
resnet44 = _partial(_network, "resnet44")
resnet56 = _partial(_network, "resnet56")
resnet110 = _partial(_network, "resnet110")

se_resnet20 = _partial(_network, "se_resnet20")
se_resnet32 = _partial(_network, "se_resnet32")
se_resnet44 = _partial(_network, "se_resnet44")
se_resnet56 = _partial(_network, "se_resnet56")
se_resnet110 = _partial(_network, "se_resnet110")

sort_resnet20 = _partial(_network, "sort_resnet20")
sort_resnet32 = _partial(_network, "sort_resnet32")
sort_resnet44 = _partial(_network, "sort_resnet44")
sort_resnet56 = _partial(_network, "sort_resnet56")
sort_resnet110 = _partial(_network, "sort_resnet110")

soag_resnet20 = _partial(_network, "soag_resnet20")
soag_resnet32 = _partial(_network, "soag_resnet32")
soag_resnet44 = _partial(_network, "soag_resnet44")
soag_resnet56 = _partial(_network, "soag_resnet56")
soag_resnet110 = _partial(_network, "soag_resnet110")

MODELS = {name: build for name, build in globals().items() if isinstance(build, _partial)}

__all__ = ["MODELS", "Classifier", "FirstOrderSoAG", "ResNet", "SEBlock", "SORTBlock", "load", "soag_resnet"]
__all__ += MODELS
