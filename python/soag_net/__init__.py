"""The networks of the SoAG paper. Each takes `num_classes`; the SoAG ones also take `soag_resnet`'s options."""

from functools import partial as _partial

from .networks import FirstOrderSoAG, ResNet, SEBlock, SORTBlock, soag_resnet

resnet20 = _partial(ResNet, 20)
resnet32 = _partial(ResNet, 32)
resnet44 = _partial(ResNet, 44)
resnet56 = _partial(ResNet, 56)
resnet110 = _partial(ResNet, 110)

se_resnet20 = _partial(ResNet, 20, block=SEBlock)
se_resnet32 = _partial(ResNet, 32, block=SEBlock)
se_resnet44 = _partial(ResNet, 44, block=SEBlock)
se_resnet56 = _partial(ResNet, 56, block=SEBlock)
se_resnet110 = _partial(ResNet, 110, block=SEBlock)

sort_resnet20 = _partial(ResNet, 20, block=SORTBlock)
sort_resnet32 = _partial(ResNet, 32, block=SORTBlock)
sort_resnet44 = _partial(ResNet, 44, block=SORTBlock)
sort_resnet56 = _partial(ResNet, 56, block=SORTBlock)
sort_resnet110 = _partial(ResNet, 110, block=SORTBlock)

soag_resnet20 = _partial(soag_resnet, 20)
soag_resnet32 = _partial(soag_resnet, 32)
soag_resnet44 = _partial(soag_resnet, 44)
soag_resnet56 = _partial(soag_resnet, 56)
soag_resnet110 = _partial(soag_resnet, 110)

MODELS = {name: build for name, build in globals().items() if isinstance(build, _partial)}

__all__ = ["MODELS", "FirstOrderSoAG", "ResNet", "SEBlock", "SORTBlock", "soag_resnet"]
__all__ += MODELS
