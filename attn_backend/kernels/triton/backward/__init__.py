"""The fused backward pass, built from the `triton` family's masks, logits and addressing."""
