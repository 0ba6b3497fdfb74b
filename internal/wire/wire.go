// Package wire holds the field encoding that all of p2pd's binary protocols share:
// little-endian integers, and byte strings behind a 32-bit length.
package wire

import (
	"encoding/binary"
	"errors"
)

// ErrTruncated means that a message ended before its last field.
var ErrTruncated = errors.New("message is truncated")

// Writer appends fields to a byte slice.
type Writer []byte

// U8 appends one byte.
func (w Writer) U8(v uint8) Writer { return append(w, v) }

// U32 appends four bytes.
func (w Writer) U32(v uint32) Writer { return binary.LittleEndian.AppendUint32(w, v) }

// U64 appends eight bytes.
func (w Writer) U64(v uint64) Writer { return binary.LittleEndian.AppendUint64(w, v) }

// Int appends v as four signed bytes.
func (w Writer) Int(v int) Writer { return w.U32(uint32(v)) }

// I64 appends eight signed bytes.
func (w Writer) I64(v int64) Writer { return w.U64(uint64(v)) }

// Bool appends one byte, 0 or 1.
func (w Writer) Bool(v bool) Writer {
	if v {
		return w.U8(1)
	}
	return w.U8(0)
}

// Bytes appends a length and then v.
func (w Writer) Bytes(v []byte) Writer { return append(w.Int(len(v)), v...) }

// Text appends a length and then v.
func (w Writer) Text(v string) Writer { return append(w.Int(len(v)), v...) }

// Sizes appends a count and then each of v.
func (w Writer) Sizes(v []int64) Writer {
	w = w.Int(len(v))
	for _, size := range v {
		w = w.I64(size)
	}
	return w
}

// Reader takes fields off a message. Past the end it yields zeros, and Err says so.
// Bytes after the last field are ignored, which leaves room for later versions.
type Reader struct {
	rest  []byte
	short bool
}

// NewReader reads from p, which the results of Bytes alias.
func NewReader(p []byte) Reader { return Reader{rest: p} }

// Err returns ErrTruncated if any field was missing.
func (r *Reader) Err() error {
	if r.short {
		return ErrTruncated
	}
	return nil
}

var zeros [8]byte

func (r *Reader) fixed(n int) []byte {
	if len(r.rest) < n {
		r.rest, r.short = nil, true
		return zeros[:n]
	}
	field := r.rest[:n]
	r.rest = r.rest[n:]
	return field
}

// U8 reads one byte.
func (r *Reader) U8() uint8 { return r.fixed(1)[0] }

// U32 reads four bytes.
func (r *Reader) U32() uint32 { return binary.LittleEndian.Uint32(r.fixed(4)) }

// U64 reads eight bytes.
func (r *Reader) U64() uint64 { return binary.LittleEndian.Uint64(r.fixed(8)) }

// Int reads four signed bytes.
func (r *Reader) Int() int { return int(int32(r.U32())) }

// I64 reads eight signed bytes.
func (r *Reader) I64() int64 { return int64(r.U64()) }

// Bool reads one byte.
func (r *Reader) Bool() bool { return r.U8() != 0 }

// Bytes reads a length and that many bytes. An empty field is nil.
func (r *Reader) Bytes() []byte {
	if n := r.Count(1); n > 0 {
		return r.fixed(n)
	}
	return nil
}

// Text reads a length and that many bytes.
func (r *Reader) Text() string { return string(r.Bytes()) }

// Sizes reads a count and that many of eight signed bytes. An empty list is nil.
func (r *Reader) Sizes() (sizes []int64) {
	for range r.Count(8) {
		sizes = append(sizes, r.I64())
	}
	return sizes
}

// Count reads the length of a list whose items take at least itemSize bytes each.
// A length that the message cannot hold counts as truncation, so it is safe to allocate by.
func (r *Reader) Count(itemSize int) int {
	n := int(r.U32())
	if n > len(r.rest)/itemSize {
		r.rest, r.short = nil, true
		return 0
	}
	return n
}
