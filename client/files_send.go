package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sort"

	"p2pd/internal/folder"
	"p2pd/internal/proto"
	"p2pd/internal/safetensors"
)

// SendPath sends a file or a folder to a [Daemon.RecvPath] on another node, and returns once it is in place there.
// A .safetensors file is checked, and travels as its tensors. Symbolic links are followed.
// What the receiver has kept from an interrupted transfer does not cross again.
// What cannot be sent, such as a socket, is left out and named in [FileSummary.Notes].
func (d *Daemon) SendPath(ctx context.Context, path, node string, options FileOptions) (FileSummary, error) {
	if options.Delete {
		return FileSummary{}, &failure{ErrInvalid, fmt.Sprintf("send to node %q: Delete is the receiver's to give", node)}
	}
	source, unlisted := folder.Scan(path)
	if unlisted != nil {
		options.Timeout = partingTimeout // only to tell a receiver that is waiting already
	}
	var summary FileSummary
	err := d.meet(ctx, senderRank, node, options, func(ctx context.Context, t *fileTransfer) error {
		if unlisted != nil {
			return unlisted
		}
		reused, err := t.send(ctx, source)
		summary = summarize(source.Listing, path, t.started)
		summary.Reused = reused
		return err
	})
	err = cmp.Or(classify(unlisted), err)
	if err != nil {
		return FileSummary{}, fmt.Errorf("send to node %q: %w", node, err)
	}
	return summary, nil
}

// send returns how many bytes the receiver had already.
func (t *fileTransfer) send(ctx context.Context, source folder.Source) (int64, error) {
	_, _, t.progress.total = source.Listing.Totals()
	err := t.tell(ctx, listingTag, source.Listing)
	if err != nil {
		return 0, err
	}
	reused, err := t.learnReusable(ctx, source)
	if err != nil {
		return 0, err
	}
	err = t.eachPart(ctx, source.Listing, reused, func(ctx context.Context, tag int64, p part, m *meter) error {
		return t.sendPart(ctx, tag, source.Files[p.entry()], p, m)
	})
	if err != nil {
		return 0, err
	}
	return folder.TotalSize(reused), t.hear(ctx, receiptTag, new(bool))
}

// describePart gives the tensors in a part, if its file has any. A tensor that it holds only some of crosses as bytes under its name.
func describePart(f *folder.File, p part) description {
	if len(f.Tensors) == 0 {
		return description{Entries: []entry{plainEntry("", p.size())}}
	}

	var entries []entry
	addBytes := func(name string, size int64) {
		last := len(entries) - 1
		if last >= 0 && entries[last].name == name {
			entries[last] = plainEntry(name, entries[last].size+size)
		} else {
			entries = append(entries, plainEntry(name, size))
		}
	}
	for _, s := range p {
		if s.Offset < f.Header {
			addBytes("__metadata__", min(s.End(), f.Header)-s.Offset)
		}
		for _, t := range tensorsIn(f, s) {
			size := min(t.Offset+t.Size, s.End()) - max(t.Offset, s.Offset)
			if size == t.Size {
				entries = append(entries, entry{t.Name, "", t.DType, t.Shape, t.Size})
			} else {
				addBytes(t.Name, size)
			}
		}
	}
	return description{Batch: true, Entries: entries}
}

// tensorsIn returns those that a span reaches into.
func tensorsIn(f *folder.File, s folder.Span) []safetensors.Tensor {
	first := sort.Search(len(f.Tensors), func(i int) bool { return f.Tensors[i].Offset+f.Tensors[i].Size > s.Offset })
	after := sort.Search(len(f.Tensors), func(i int) bool { return f.Tensors[i].Offset >= s.End() })
	return f.Tensors[first:after]
}

// tap is the payload of a part on its way out.
type tap struct {
	file  *folder.Reader
	part  part
	meter *meter
}

func (t tap) ReadAt(p []byte, offset int64) (int, error) {
	n, err := t.part.access(p, offset, t.file.ReadAt)
	t.meter.note(offset, n)
	return n, err
}

func (t tap) WriteAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

func (t *fileTransfer) sendPart(ctx context.Context, tag int64, f *folder.File, p part, m *meter) error {
	file, err := f.Open()
	if err != nil {
		return err
	}
	defer file.Close()
	op := &operation{what: func() string { return "sending " + f.Path() }, payload: tap{file, p, m}}
	t.group.send(ctx, op, proto.Send{Dst: t.peer, Tag: tag, Size: p.size()}, describePart(f, p), nil)
	<-op.done
	return op.err
}
