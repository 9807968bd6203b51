# Every model class of Transformers, tiny and random, against eager attention.

.PHONY: sweep test-sweep

# `make sweep TRANSFORMERS=5.19.0` tries that release in place of the one in .venv.
TRANSFORMERS ?=
# Options for tests/sweep/sweep.py, such as `--only Gemma --verbose`.
SWEEP ?=

TRANSFORMERS_DIR := $(CURDIR)/build/transformers
OTHER_TRANSFORMERS := $(if $(TRANSFORMERS),$(TRANSFORMERS_DIR)/$(TRANSFORMERS)/.ready)
SWEEP_ENV := OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 \
	$(if $(TRANSFORMERS),PYTHONPATH=$(TRANSFORMERS_DIR)/$(TRANSFORMERS))

# Transformers does not depend on PyTorch, so this folder gets no second copy of it.
$(TRANSFORMERS_DIR)/%/.ready: | $(VENV_READY) $(UV)
	$(UV) pip install --quiet -p $(VENV) --target $(@D) transformers==$*
	@touch $@

sweep: extension $(OTHER_TRANSFORMERS) ## Compare every model class of Transformers with eager attention
	$(IN_VENV) $(SWEEP_ENV) python tests/sweep/sweep.py $(SWEEP)

test-sweep: extension $(OTHER_TRANSFORMERS) ## A seeded sample of the sweep, and proof that it can fail
	$(IN_VENV) $(SWEEP_ENV) pytest -q tests/sweep
