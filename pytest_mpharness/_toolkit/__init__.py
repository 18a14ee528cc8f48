"""What users launch with: small clients of the core. Nothing here imports pytest."""
