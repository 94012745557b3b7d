"""Print a hash of all that the prebuilt extension is made from. Builds differ between folders, so this is compared."""

import hashlib
from pathlib import Path

HERE = Path(__file__).parent
SHARED = [f"../dbgext/views/static/{name}" for name in ("console.*", "heatmap.*", "freshness.*", "dashboard.js")]
SOURCES = ["src/*", "style/*", "package.json", "package-lock.json", "tsconfig.json", *SHARED]

if __name__ == "__main__":
    paths = [path for pattern in SOURCES for path in sorted(HERE.glob(pattern))]
    texts = (f"{path.name}\0{path.read_text(encoding='utf-8')}\0" for path in paths)
    print(hashlib.sha256("".join(texts).encode()).hexdigest())
