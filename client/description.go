package client

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"p2pd/internal/dtype"
	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

// description is what travels ahead of a message's bytes.
type description struct {
	Batch   bool
	Entries []entry
}

// The forms, of which one is a description's first byte.
const (
	formSingle = iota
	formBatch
	formLong // it stands for one that is part of the payload
)

// entry describes one tensor.
type entry struct {
	name, kind, dtype string
	shape             []int64
	size              int64
}

// isSkeleton tells the entry in which Python says how it nests the others. It has no bytes, and Go has no use for it.
func (e entry) isSkeleton() bool { return e.size == 0 && strings.HasPrefix(e.kind, "skeleton:") }

// minEntrySize is what an entry takes with empty texts and no dimensions.
const minEntrySize = 24

func (e entry) String() string { return fmt.Sprintf("%s %v (%d bytes)", e.dtype, e.shape, e.size) }

func plainEntry(name string, size int64) entry {
	return entry{name, "buffer", "uint8", []int64{size}, size}
}

func entryFor(t Tensor) entry {
	size := int64(len(t.Data))
	if t.DType == "" {
		return plainEntry(t.Name, size)
	}
	return entry{t.Name, "", t.DType, t.Shape, size}
}

// describe checks tensors, and returns their description.
func describe(tensors []Tensor) (description, error) {
	d := description{Batch: len(tensors) != 1 || tensors[0].Name != "", Entries: make([]entry, 0, len(tensors))}
	names := make(map[string]bool, len(tensors))
	for _, t := range tensors {
		e := entryFor(t)
		switch {
		case !dtype.Named(e.dtype):
			return d, &failure{ErrInvalid, fmt.Sprintf("%q is not a dtype: use PyTorch's or NumPy's name, such as \"bfloat16\"", e.dtype)}
		case !dtype.Fits(e.dtype, e.shape, e.size):
			return d, &failure{ErrInvalid, fmt.Sprintf("%d bytes are not %s of shape %v", e.size, e.dtype, e.shape)}
		case names[t.Name]:
			return d, &failure{ErrInvalid, fmt.Sprintf("two tensors of one batch are named %q", t.Name)}
		}
		names[t.Name] = true
		d.Entries = append(d.Entries, e)
	}
	return d, nil
}

func (d description) encode() ([]byte, error) {
	var form uint8 = formSingle
	if d.Batch {
		form = formBatch
	}
	w := wire.Writer(make([]byte, 0, 64)).U8(form).Int(len(d.Entries))
	for _, e := range d.Entries {
		w = w.Text(e.name).Text(e.kind).Text(e.dtype).Sizes(e.shape).I64(e.size)
		if len(w) > proto.MaxDescription {
			return nil, &failure{ErrLimit, fmt.Sprintf("the names and shapes of %d tensors take more than 1 GiB: send smaller batches", len(d.Entries))}
		}
	}
	return w, nil
}

// parseDescription returns only a description that adds up to the size of its message.
func parseDescription(meta []byte, size int64) (description, error) {
	r := wire.NewReader(meta)
	form := r.U8()
	d := description{Batch: form == formBatch, Entries: make([]entry, r.Count(minEntrySize))}
	for i := range d.Entries {
		d.Entries[i] = entry{r.Text(), r.Text(), r.Text(), r.Sizes(), r.I64()}
	}
	if r.Err() != nil || form > formBatch {
		return d, errors.New("the message's description is malformed")
	}

	for _, e := range d.Entries {
		if !dtype.Fits(e.dtype, e.shape, e.size) || e.size > size {
			return d, fmt.Errorf("the message describes an impossible tensor, %v", e)
		}
		size -= e.size
	}
	if size != 0 || !d.Batch && len(d.Entries) != 1 {
		return d, errors.New("the message's description does not add up to its size")
	}
	if d.Batch {
		d.Entries = slices.DeleteFunc(d.Entries, entry.isSkeleton)
	}
	return d, nil
}

// fit orders the receiver's tensors as the sender's are, or says how they differ.
func (d description) fit(out []Tensor, own description, giver, taker string) ([]Tensor, error) {
	mismatch := func(format string, args ...any) error { return &failure{ErrMismatch, fmt.Sprintf(format, args...)} }
	if d.Batch != own.Batch {
		form := map[bool]string{true: "a batch", false: "one tensor"}
		return nil, mismatch("the send has %s, but the receive expects %s", form[d.Batch], form[own.Batch])
	}
	unused := make(map[string]Tensor, len(out))
	for _, t := range out {
		unused[t.Name] = t
	}
	var ordered []Tensor
	for _, sent := range d.Entries {
		t, found := unused[sent.name]
		if !found {
			return nil, mismatch("%s has %q, but %s does not", giver, sent.name, taker)
		}
		expected := entryFor(t)
		sameShape := !d.Batch || slices.Equal(expected.shape, sent.shape)
		if expected.dtype != sent.dtype || expected.size != sent.size || !sameShape {
			named := ""
			if d.Batch {
				named = fmt.Sprintf(" for %q", sent.name)
			}
			return nil, mismatch("%s has %v%s, but %s expects %v", giver, sent, named, taker, expected)
		}
		delete(unused, sent.name)
		ordered = append(ordered, t)
	}
	for _, t := range out {
		if _, left := unused[t.Name]; left {
			return nil, mismatch("%s expects %q, but %s does not have it", taker, t.Name, giver)
		}
	}
	return ordered, nil
}

func (d description) allocate() []Tensor {
	var tensors []Tensor
	for _, e := range d.Entries {
		shape := append([]int64{}, e.shape...) // a scalar's is empty, and not nil
		tensors = append(tensors, Tensor{Name: e.name, DType: e.dtype, Shape: shape, Data: make([]byte, e.size)})
	}
	return tensors
}
