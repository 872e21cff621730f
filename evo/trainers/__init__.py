"""How models are held, trained and evaluated on a device. `trainer.py` is the place to start."""
