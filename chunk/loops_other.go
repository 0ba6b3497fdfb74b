//go:build !amd64

package chunk

var fastest portable
