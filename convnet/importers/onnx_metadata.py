"""The keys of an ONNX model's metadata that our export writes, and our import reads."""

PREPROCESSING_KEY = "convnet.preprocessing"  # a Preprocessing message, as protobuf text
CLASS_NAMES_KEY = "convnet.class_names"  # a JSON list
