"""The layers of a network as structured ops, shared by the ONNX reader and the Python builder.

Images are laid out as batch, channels, then the spatial axes. A function given arguments that do
not fit raises `InputError`. f16 and bf16 are computed and summed in f32, then rounded once.
"""
