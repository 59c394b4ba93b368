"""The backend for multi-head latent attention (MLA)."""
