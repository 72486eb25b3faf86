PYTHON ?= python3
VENV ?= .venv
BACKEND ?= memory
JOBS ?= 8

SERVERS_etcd := etcd
SERVERS_consul := consul
SERVERS_kubernetes := etcd kube-apiserver
ALL_SERVERS := etcd consul kube-apiserver
RELEASE := fd66696

EXAMPLE := docs/examples/sqlite_backend
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(PINS)
WITH_SERVERS := $(BIN)/python scripts/with_servers.py

.PHONY: help demo test test-oldest test-upgrade chaos bench lint clean

help:
	@echo "make demo [BACKEND=etcd]          see a watcher live through a crash and an outage"
	@echo "                                  BACKEND is memory, etcd, consul or kubernetes"
	@echo "make test [ARGS='-k etcd']        run the tests on real servers"
	@echo "make test-oldest                  the same, with the oldest dependencies that are allowed"
	@echo "make test-upgrade                 run the last release's examples, and that release beside this"
	@echo "make chaos [ARGS='--seed 7']      run random faults on three-node clusters"
	@echo "make bench [ARGS=--quick]         measure the backends beside the bare clients"
	@echo "make lint                         run ruff and mypy"
	@echo "make clean                        remove the venv and the downloaded servers"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/for-memory: setup.cfg | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/for-etcd $(VENV)/for-consul $(VENV)/for-kubernetes: $(VENV)/for-%: setup.cfg | $(BIN)/python
	$(INSTALL) --editable '.[$*]' py-rattler
	@touch $@

$(VENV)/for-dev: setup.cfg $(EXAMPLE)/pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[etcd,consul,kubernetes,dev]' --editable $(EXAMPLE)
	@touch $@

$(VENV)/for-%:
	$(error BACKEND must be memory, etcd, consul or kubernetes, not '$*')

demo: $(VENV)/for-$(BACKEND)
	@$(WITH_SERVERS) $(SERVERS_$(BACKEND)) -- $(BIN)/discovery demo --backend $(BACKEND)

# The first line compiles the tests, which each of the processes would otherwise do for itself.
test: $(VENV)/for-dev
	@$(BIN)/python -m pytest --collect-only >/dev/null || true
	$(WITH_SERVERS) $(ALL_SERVERS) nginx -- $(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

# Each `name>=version` of setup.cfg is pinned to that version. The benchmarks' Kubernetes clients
# are held back too, because their current releases do not accept those pins.
test-oldest:
	mkdir -p .venv-oldest
	sed -n 's/^ *\([a-z0-9-]*\)>=/\1==/p' setup.cfg > .venv-oldest/pins.txt
	printf '%s\n' kubernetes==31.0.0 lightkube==0.15.8 >> .venv-oldest/pins.txt
	$(MAKE) test VENV=.venv-oldest PINS='--constraint .venv-oldest/pins.txt'

# The last release is taken from the git history, and installed as its users have it.
.venv-release/installed:
	$(PYTHON) -m venv $(@D)
	git archive --prefix=source/ $(RELEASE) | tar -x -C $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check '$(@D)/source[etcd,consul]'
	@touch $@

test-upgrade: export MANUAL := $(CURDIR)/.venv-release/source
test-upgrade: export PYTHONPATH := $(MANUAL)/$(EXAMPLE)
test-upgrade: $(VENV)/for-dev .venv-release/installed
	$(MAKE) test ARGS='-m manual'
	$(MAKE) test ARGS=tests/released/side_by_side.py

chaos: $(VENV)/for-dev
	$(WITH_SERVERS) $(ALL_SERVERS) -- $(BIN)/python -m tests.chaos $(ARGS)

bench: $(VENV)/for-dev
	@$(WITH_SERVERS) $(ALL_SERVERS) -- $(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/for-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict discovery backends benchmarks scripts testbed $(EXAMPLE)/discovery_sqlite

clean:
	rm -rf $(VENV) .venv-oldest .venv-release .servers build dist *.egg-info $(EXAMPLE)/*.egg-info
