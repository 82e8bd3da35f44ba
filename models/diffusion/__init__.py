"""Text-guided translation and pose-preserved diffusion, on diffusers models."""
