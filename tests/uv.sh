# Sourced by the scripts that build environments. It sets $python, $uv and $torch_source.
python=$(command -v "${PYTHON:-python3}")

uv=$(command -v uv || echo .venv-trainers-uv/bin/uv)
if [ ! -x "$uv" ]; then
  "$python" -m venv .venv-trainers-uv
  .venv-trainers-uv/bin/python -m pip install --quiet uv==0.13.15
fi

# The pins name torch's CPU build, which pip's own setting may supply. uv does not read that setting.
torch_source=()
for place in ${PIP_FIND_LINKS:-}; do torch_source+=(--find-links "$place"); done
[ ${#torch_source[@]} -gt 0 ] || torch_source=(--torch-backend cpu)
