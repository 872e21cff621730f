"""Training loops that users bring: an `evo.Trainable`, a trainable of Ray Tune's, or a command."""
