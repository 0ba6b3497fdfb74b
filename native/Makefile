# Builds libp2pd, and needs only a C compiler. The flags are in files that the wheel's hook and clang's tools read too.
CFLAGS ?= -g
compile = $(CC) $(shell cat compile_flags.txt) -Werror -Iinclude $(CFLAGS)

sources := $(wildcard src/*.c)
# The folder's own time changes when a file is deleted from it.
inputs := $(wildcard src src/* include/*.h *_flags.txt) Makefile

.PHONY: library
.DELETE_ON_ERROR:

library: $(if $(sources),build/libp2pd.so ../python/src/p2pd/libp2pd.so)

# Both are renamed into place, since a running program may have the old file mapped.
build/libp2pd.so.0: $(inputs)
	@mkdir -p build
	$(compile) $(shell cat library_flags.txt) $(sources) -o $@.$$$$ && mv $@.$$$$ $@

../python/src/p2pd/libp2pd.so: build/libp2pd.so.0
	cp $< $@.$$$$ && mv $@.$$$$ $@

build/libp2pd.so: | build/libp2pd.so.0
	ln -sf libp2pd.so.0 $@
