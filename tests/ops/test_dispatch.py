"""Which implementation runs where, and what happens when the library cannot be used."""

import json
import shutil
import threading
import warnings

import keras
import pytest
import tensorflow as tf
from op_cases import assert_equal, op_types
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework import kernels as kernel_registry

from keras_qdq import ops
from keras_qdq.ops import _library


def rounded(x):
    return ops.fake_quantize(x, 1.0, 0, quant_min=-8, quant_max=7)


def is_native(**options):
    traced = tf.function(lambda x: rounded(x), **options).get_concrete_function(tf.ones(2))
    return "KerasQdqSnap" in op_types(traced)


@pytest.mark.usefixtures("native")
class TestWithTheLibrary:
    def test_build_info(self):
        info = _library.build_info()
        assert set(info) == {"native", "simd", "cuda", "tensorflow"}
        assert info["simd"].isupper()
        assert info["tensorflow"].split(".")[:2] == tf.__version__.split(".")[:2]

    def test_graphs_are_native_unless_xla_compiles_them(self):
        assert is_native()
        assert not is_native(jit_compile=True)

    def test_stock_ops_affects_only_its_own_thread(self):
        seen = []
        with _library.stock_ops():
            assert not is_native()
            other = threading.Thread(target=lambda: seen.append(is_native()))
            other.start()
            other.join()
        assert seen == [True]
        assert is_native()

    @pytest.mark.parametrize("route", ["tf.saved_model.save", "model.export"])
    def test_no_native_op_lands_in_a_saved_model(self, tmp_path, route):
        x = tf.constant([[0.4, 2.6]])
        if route == "model.export":
            model = keras.Sequential([keras.Input([2]), keras.layers.Lambda(rounded)])
            model.predict(x, verbose=0)
            model.export(tmp_path, verbose=False)
        else:
            module = tf.Module()
            module.serve = tf.function(rounded, input_signature=[tf.TensorSpec([None, 2])])
            module.serve(x)
            tf.saved_model.save(module, tmp_path)
        saved = saved_model_pb2.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
        used = [op.name for op in saved.meta_graphs[0].meta_info_def.stripped_op_list.op]
        assert "Round" in used
        assert not [name for name in used if "KerasQdq" in name]
        assert_equal(tf.saved_model.load(tmp_path).serve(x), [[0, 3]])

    def test_every_kernel_registers_for_the_gpu_too(self):
        if not _library.build_info()["cuda"]:
            assert not shutil.which("nvcc"), "nvcc is here, so the CUDA library should have loaded"
            pytest.skip("built without CUDA")
        names = [name for name in dir(_library.load().ops) if name.startswith("KerasQdq")]
        names.remove("KerasQdqSimdTarget")
        for name in (
            "LookUp",
            "Program",
            "Pack",
            "Product",
            "MatMul",
            "QuantizeGroups",
            "QuantizeGroupsGrad",
        ):
            names.remove(f"KerasQdq{name}")  # A GPU runs its twin.
        assert len(names) == 10
        for name in names:
            registered = kernel_registry.get_registered_kernels_for_op(name).kernel
            assert sorted(k.device_type for k in registered) == ["CPU"] * 4 + ["GPU"] * 4, name


class TestWithoutTheLibrary:
    @pytest.fixture(params=["missing", "another TensorFlow", "damaged"])
    def reason(self, request, tmp_path, monkeypatch):
        """Puts an unusable library in place, and returns what the user should be told."""
        version = "2.3.0" if request.param == "another TensorFlow" else tf.__version__
        (tmp_path / "build.json").write_text(json.dumps({"tensorflow": version}))
        (tmp_path / "libkeras_qdq_cpu.so").write_text("not a library")
        folder = None if request.param == "missing" else tmp_path
        monkeypatch.setattr(_library, "_find_folder", lambda: folder)
        _library.load.cache_clear()
        yield {"missing": "not compiled", "damaged": "failed to load"}.get(request.param, "2.3.0")
        _library.load.cache_clear()

    def test_one_warning_says_why_and_what_to_run(self, reason, monkeypatch):
        monkeypatch.delenv("KERAS_QDQ_KERNELS", raising=False)
        with pytest.warns(RuntimeWarning, match=f"{reason}.*pip install") as caught:
            assert_equal(rounded([0.4, 2.6]), [0, 3])
            assert not _library.build_info()["native"]
        assert len(caught) == 1

    def test_native_makes_it_an_error(self, reason, monkeypatch):
        monkeypatch.setenv("KERAS_QDQ_KERNELS", "native")
        with pytest.raises(ImportError, match=reason):
            rounded([0.4])

    def test_portable_is_silent(self, reason, monkeypatch):
        monkeypatch.setenv("KERAS_QDQ_KERNELS", "portable")
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            assert_equal(rounded([0.4, 2.6]), [0, 3])

    def test_any_other_choice_is_refused(self, reason, monkeypatch):
        monkeypatch.setenv("KERAS_QDQ_KERNELS", "fast")
        with pytest.raises(ValueError, match="'auto', 'native' or 'portable'"):
            rounded([0.4])
