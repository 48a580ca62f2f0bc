# Sourced by the checks. Sets `root` to the checkout and enters `scratch`, a folder that is removed on exit.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# Copies the working tree, without anything that was built in it, to the folder $1 in `scratch`.
copy_sources() {
    mkdir "$scratch/$1"
    (cd "$root" && git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$scratch/$1")
}
