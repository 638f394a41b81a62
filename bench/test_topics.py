import importlib
import pkgutil

import pytest

from bench import compare
from bench.harness import PAGE_DIRECTORY


@pytest.mark.parametrize("topic", [module_info.name for module_info in pkgutil.iter_modules(compare.__path__)])
def test_topic_imports_and_is_in_the_index(topic):
    assert callable(importlib.import_module(f"bench.compare.{topic}").run_benchmark)
    entry = f"({topic}.md)" if (PAGE_DIRECTORY / f"{topic}.md").exists() else f"`bench/run {topic}`"
    assert entry in (PAGE_DIRECTORY / "README.md").read_text()
