//go:build !amd64

package reduce

func accelerators() []func(primitives) { return nil }
