"""Builds a class for each message of proto/convnet_config.proto. The generated messages.pyi gives their types.

The classes come from the compiled descriptor, which any version of protobuf reads. They have a pool of their own, so
that a program may load Toronto ConvNet's schema too.
"""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("schema.desc").read_bytes()).file[0])
DESCRIPTOR = _POOL.FindFileByName("convnet_config.proto")
globals().update({name: message_factory.GetMessageClass(m) for name, m in DESCRIPTOR.message_types_by_name.items()})
