package folder

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"p2pd/internal/safetensors"
)

// File is a file of a source, as it was when it was listed.
type File struct {
	// Header is the bytes before the first tensor: all of them, unless it is a safetensors file.
	Header  int64
	Tensors []safetensors.Tensor

	path    string
	info    fs.FileInfo
	invalid error // why it is no safetensors file, although it is named like one

	// first is the file that was first opened. Its parts are read through several opens, and must not come from two files.
	first     fs.FileInfo
	firstOnce sync.Once
}

func inspect(path string) (*File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	beyond, _ := file.ReadAt(make([]byte, 1), info.Size())
	if beyond > 0 {
		return nil, fmt.Errorf("%s holds more than its stated size: it is growing, or is not an ordinary file", path)
	}

	f := &File{Header: info.Size(), path: path, info: info}
	if !strings.EqualFold(filepath.Ext(path), ".safetensors") {
		return f, nil
	}
	header, tensors, err := safetensors.Index(file, info.Size())
	if err == nil {
		f.Header, f.Tensors = header, tensors
	}
	f.invalid = err
	return f, nil
}

// Path is where the file is.
func (f *File) Path() string { return f.path }

// Size is in bytes.
func (f *File) Size() int64 { return f.info.Size() }

// Reader reads a File, and fails once that differs from what was listed.
type Reader struct {
	listed *File
	file   *os.File
}

// Open fails if the file has changed since it was listed.
func (f *File) Open() (*Reader, error) {
	file, err := os.Open(f.path)
	if err != nil {
		return nil, err
	}
	r := &Reader{f, file}
	err = r.checkUnchanged()
	if err != nil {
		file.Close()
		return nil, err
	}
	return r, nil
}

func (r *Reader) checkUnchanged() error {
	now, err := r.file.Stat()
	if err != nil {
		return err
	}
	r.listed.firstOnce.Do(func() { r.listed.first = now })
	asListed := now.Size() == r.listed.Size() && now.ModTime().Equal(r.listed.info.ModTime())
	if !asListed || !os.SameFile(now, r.listed.first) {
		return fmt.Errorf("%s changed while it was being sent", r.listed.path)
	}
	return nil
}

// ReadAt implements [io.ReaderAt].
func (r *Reader) ReadAt(p []byte, offset int64) (int, error) {
	n, readErr := r.file.ReadAt(p, offset)
	err := r.checkUnchanged()
	if err != nil {
		return 0, err
	}
	return n, readErr
}

// Close closes the file.
func (r *Reader) Close() error { return r.file.Close() }
