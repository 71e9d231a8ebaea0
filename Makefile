# A front for CMake. `make` gives build/shunt and build/libshunt.so.
BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
PREFIX ?= /usr/local

CONFIGURE = cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DSHUNT_LTO=ON $(CMAKE_FLAGS)
CTEST = ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -j $(JOBS)

.PHONY: all demo bench install package tests test test-long test-sanitized test-aarch64 lint clean
.NOTPARALLEL:

all:
	@scripts/install-packages.sh packages/build.txt
	$(CONFIGURE) -DSHUNT_TESTS=OFF
	cmake --build $(BUILD)

install: all
	DESTDIR="$(DESTDIR)" packaging/install.sh $(BUILD) "$(PREFIX)"

package: all
	@scripts/install-packages.sh packages/package.txt
	packaging/make-deb.sh $(BUILD) .

demo: all
	@scripts/install-packages.sh packages/demo.txt
	@scripts/demo.sh $(BUILD)

bench: all
	@scripts/install-packages.sh packages/demo.txt packages/bench.txt packages/test-rdma.txt
	lab/run --fetch
	set -f; bench/run.py --build $(BUILD) $(ROWS)

tests:
	@scripts/install-packages.sh packages/build.txt packages/test-*.txt
	$(CONFIGURE) -DSHUNT_TESTS=ON
	cmake --build $(BUILD)

test: tests
	$(CTEST) -LE long

test-long: tests
	$(CTEST) -L long

# Built by clang, so that both compilers are tried. Tests labelled `outside` spend their time in
# other people's programs or in a virtual machine.
test-sanitized: BUILD = build-sanitized
test-sanitized: CMAKE_FLAGS += -DCMAKE_C_COMPILER=clang-22 -DSHUNT_SANITIZE=ON -DSHUNT_LTO=OFF
test-sanitized: tests
	$(CTEST) -LE 'long|outside'

# Cross-builds the library, and runs under qemu-user the unit tests that need only libc.
PORTABLE_TESTS = cli.rules cli.stats_walk datagram_log engine wire_packet
test-aarch64: BUILD = build-aarch64
test-aarch64:
	@scripts/install-packages.sh packages/build.txt packages/aarch64.txt
	$(CONFIGURE) -DSHUNT_TESTS=ON --toolchain scripts/aarch64.cmake
	cmake --build $(BUILD) --target libshunt $(PORTABLE_TESTS)
	$(CTEST) -R "^($$(echo $(PORTABLE_TESTS) | tr ' ' '|'))$$"

lint: tests
	@scripts/install-packages.sh packages/lint.txt
	scripts/lint.sh $(BUILD)

clean:
	rm -rf build build-*
