"""The experiments of Dalla Riva, arXiv 2604.05469, as configs of the engine.

Published figures are from the paper and from the author's result files (github.com/gvdr/llm_evo_veridicity).
"""
