// Package textfile reads the small files that operators edit by hand.
package textfile

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxSize is far above any key or configuration file, and stops a wrong path from being read whole.
const maxSize = 1 << 20

// Read returns the text of a file, without any byte-order mark.
func Read(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(WithoutMark(file), maxSize+1))
	if err == nil && len(text) > maxSize {
		err = fmt.Errorf("%s is larger than 1 MiB", path)
	}
	return string(text), err
}

// WithoutMark drops a byte-order mark, and decodes the UTF-16 that one announces.
func WithoutMark(in io.Reader) io.Reader {
	return transform.NewReader(in, unicode.BOMOverride(transform.Nop))
}
