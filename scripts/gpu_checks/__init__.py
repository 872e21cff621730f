"""The parts of scripts/gpu-check. Each yields figures as text, and claims with whether they hold."""
