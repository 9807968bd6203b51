from splitfuse.flash_attn.layers import rotary

__all__ = ["rotary"]
