"""The benchmark of jgs. `python bench/run.py` is its only public interface."""
