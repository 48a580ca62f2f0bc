"""The backends: `cpu` in C++, `triton`, and `aten` in torch's operators. Each fits `protocol.Backend`."""
