"""Multi-head latent attention (MLA), whose cache holds one compressed row per token."""
