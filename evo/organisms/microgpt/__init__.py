"""The paper's model organism: a transformer of 27,000 parameters, on prose and on code."""
