package folder

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Span is a range of the file that is one of a listing's entries.
type Span struct {
	Entry  int   `json:"entry"`
	Offset int64 `json:"offset"`
	Size   int64 `json:"size"`
}

// End is the offset of the first byte after it.
func (s Span) End() int64 { return s.Offset + s.Size }

// TotalSize adds spans up.
func TotalSize(spans []Span) (bytes int64) {
	for _, s := range spans {
		bytes += s.Size
	}
	return bytes
}

// Append adds a span to a list, as part of the last one if it continues that.
func Append(spans []Span, next Span) []Span {
	last := len(spans) - 1
	switch {
	case next.Size == 0:
		return spans
	case last >= 0 && spans[last].Entry == next.Entry && spans[last].End() == next.Offset:
		spans[last].Size += next.Size
		return spans
	}
	return append(spans, next)
}

// Without returns the spans of the listing's files that are not among the given ones, which must be in order and apart.
func (l Listing) Without(spans []Span) (rest []Span) {
	for i, e := range l.Entries {
		if e.Folder {
			continue
		}
		var offset int64
		for len(spans) > 0 && spans[0].Entry == i {
			rest = Append(rest, Span{i, offset, spans[0].Offset - offset})
			offset = spans[0].End()
			spans = spans[1:]
		}
		rest = Append(rest, Span{i, offset, e.Size - offset})
	}
	return rest
}

// CheckSpans refuses spans that are not in the listing's files, in order and apart.
func (l Listing) CheckSpans(spans []Span) error {
	var last Span
	for _, s := range spans {
		inOrder := s.Entry > last.Entry || s.Entry == last.Entry && s.Offset >= last.End()
		inAFile := inOrder && s.Entry < len(l.Entries) && !l.Entries[s.Entry].Folder
		if !inAFile || s.Offset < 0 || s.Size <= 0 || s.Size > l.Entries[s.Entry].Size-s.Offset {
			return errors.New("the other end names bytes that the source does not have")
		}
		last = s
	}
	return nil
}

// written returns the spans of a file's first size bytes that may have been written, so that a transfer needs no record of its own.
// The file system tells them from space that is only reserved. One that cannot gives the whole file.
func written(file *os.File, entry int, size int64) (spans []Span) {
	for offset := int64(0); offset < size; {
		start, err := file.Seek(offset, unix.SEEK_DATA)
		if err != nil || start >= size { // the error says that no data follows
			break
		}
		offset, err = file.Seek(start, unix.SEEK_HOLE)
		if err != nil || offset <= start {
			break
		}
		spans = append(spans, Span{entry, start, min(offset, size) - start})
	}
	return spans
}

// unreserve gives back the space that is reserved around a file's written spans, where the file system can.
func unreserve(file *os.File, spans []Span, size int64) {
	whole := Listing{Entries: []Entry{{Size: size}}}
	for _, hole := range whole.Without(spans) {
		_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, hole.Offset, hole.Size)
	}
}
