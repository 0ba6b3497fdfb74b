//go:build !amd64

package reduce

func accelerate(p primitives) primitives { return p }
