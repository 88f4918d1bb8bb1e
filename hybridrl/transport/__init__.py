"""How weights cross from one process to another.

vLLM's and SGLang's workers import this in their own environment, so it needs only torch and safetensors.
"""
