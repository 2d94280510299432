"""The fused SONIC block: a SONIC layer, a norm, a shortcut and an activation."""
