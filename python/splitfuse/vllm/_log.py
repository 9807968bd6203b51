"""The plug-in's logger."""

from vllm.logger import init_logger

# vLLM prints the records of its own loggers only.
logger = init_logger("vllm.splitfuse")
