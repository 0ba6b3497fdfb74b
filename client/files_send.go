package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"p2pd/internal/folder"
	"p2pd/internal/proto"
)

// SendPath sends a file or a folder to a [Daemon.RecvPath] on another node, and returns once it is in place there.
// A .safetensors file is checked, and travels as its tensors. Symbolic links are followed.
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
		err := t.send(ctx, source)
		summary = summarize(source.Listing, path, t.started)
		return err
	})
	err = cmp.Or(classify(unlisted), err)
	if err != nil {
		return FileSummary{}, fmt.Errorf("send to node %q: %w", node, err)
	}
	return summary, nil
}

func (t *fileTransfer) send(ctx context.Context, source folder.Source) error {
	err := t.tell(ctx, listingTag, source.Listing)
	if err != nil {
		return err
	}
	err = t.eachFile(ctx, source.Listing, func(ctx context.Context, index int) error { return t.sendFile(ctx, int64(index), source.Files[index]) })
	if err != nil {
		return err
	}
	return t.hear(ctx, receiptTag, new(bool))
}

// describeFile gives a file's tensors, if it has any. Otherwise it crosses as bytes.
func describeFile(f *folder.File) description {
	plain := description{Entries: []entry{plainEntry("", f.Size())}}
	if len(f.Tensors) == 0 {
		return plain
	}
	typed := description{Batch: true, Entries: []entry{plainEntry("__metadata__", f.Header)}}
	for _, t := range f.Tensors {
		typed.Entries = append(typed.Entries, entry{t.Name, "", t.DType, t.Shape, t.Size})
	}
	return typed
}

// tap is the payload of a file on its way out.
type tap struct {
	file    *folder.Reader
	advance func(bytes int)
}

func (t tap) ReadAt(p []byte, offset int64) (int, error) {
	n, err := t.file.ReadAt(p, offset)
	t.advance(n)
	return n, err
}

func (t tap) WriteAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

func (t *fileTransfer) sendFile(ctx context.Context, tag int64, f *folder.File) error {
	file, err := f.Open()
	if err != nil {
		return err
	}
	defer file.Close()
	op := &operation{what: func() string { return "sending " + f.Path() }, payload: tap{file, t.advance}}
	t.group.send(ctx, op, proto.Send{Dst: t.peer, Tag: tag, Size: f.Size()}, describeFile(f), nil)
	<-op.done
	return op.err
}
