"""Prints, as CMake commands, what it takes to compile against the installed TensorFlow."""

import tensorflow as tf

compile_flags = tf.sysconfig.get_compile_flags()
variables = {
    "TF_VERSION": tf.__version__,
    "TF_INCLUDE": tf.sysconfig.get_include(),
    "TF_COMPILE_FLAGS": ";".join(flag for flag in compile_flags if not flag.startswith("-I")),
    "TF_LINK_FLAGS": ";".join(tf.sysconfig.get_link_flags()),
    "TF_LIBRARY_DIR": tf.sysconfig.get_lib(),
    "TF_HAS_CUDA": tf.test.is_built_with_cuda(),
}
for name, value in variables.items():
    print(f"set({name} [==[{value}]==])")
