package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"p2pd/internal/folder"
	"p2pd/internal/proto"
)

// RecvPath receives what a [Daemon.SendPath] on another node sends. Nothing appears until all of it has arrived and is on disk.
//
// A file replaces path, or goes into it if path is a folder or ends in a slash. A folder becomes path. What came replaces the files
// and links of the same names, and the others stay, unless [FileOptions.Delete] is set. If a loader could take some of those for
// part of the new checkpoint, the error is [ErrMismatch], and no byte has moved.
func (d *Daemon) RecvPath(ctx context.Context, path, node string, options FileOptions) (FileSummary, error) {
	var summary FileSummary
	err := prepareDestination(ctx, path, options.Delete)
	if err == nil {
		err = d.meet(ctx, receiverRank, node, options, func(ctx context.Context, t *fileTransfer) (err error) {
			summary, err = t.receive(ctx, path)
			return err
		})
	}
	if err != nil {
		return FileSummary{}, fmt.Errorf("receive from node %q: %w", node, classify(err))
	}
	return summary, nil
}

func (t *fileTransfer) receive(ctx context.Context, path string) (FileSummary, error) {
	var l folder.Listing
	err := t.hear(ctx, listingTag, &l)
	if err != nil {
		return FileSummary{}, err
	}
	arrival, err := folder.Begin(ctx, path, l, t.options.Delete)
	if err != nil {
		return FileSummary{}, err
	}
	defer arrival.Close()

	err = t.eachFile(ctx, l, func(ctx context.Context, index int) error {
		return t.recvFile(ctx, int64(index), arrival, l.Entries[index])
	})
	if err != nil {
		return FileSummary{}, err
	}
	deleted, err := arrival.Commit(ctx)
	if err != nil {
		return FileSummary{}, err
	}

	summary := summarize(l, arrival.Path(), t.started)
	summary.Deleted = deleted
	_ = t.tell(ctx, receiptTag, true) // the files are in place, whether or not the sender is still there to hear it
	return summary, nil
}

// sink is the payload of a file on its way in.
type sink struct {
	file    *folder.Writer
	advance func(bytes int)
}

func (s sink) WriteAt(p []byte, offset int64) (int, error) {
	n, err := s.file.WriteAt(p, offset)
	s.advance(n)
	return n, err
}

func (s sink) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

func (t *fileTransfer) recvFile(ctx context.Context, tag int64, arrival *folder.Arrival, e folder.Entry) error {
	file, err := arrival.Open(e)
	if err != nil {
		return err
	}
	choose := func(_ []byte, size int64) (payload, error) {
		if size != e.Size {
			return nil, fmt.Errorf("%d bytes came where %d were listed", size, e.Size)
		}
		return sink{file, t.advance}, nil
	}
	op := &operation{what: func() string { return "receiving " + file.Path() }, receive: &receive{choose: choose}}
	t.group.recv(ctx, op, proto.Recv{Src: t.peer, Tag: tag}, nil)
	<-op.done
	return cmp.Or(op.err, file.Close())
}
