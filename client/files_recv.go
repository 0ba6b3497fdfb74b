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
//
// If it fails, what has arrived stays in a hidden folder, which the error names. The next call for the same path checks that against
// the source, and receives only the rest.
func (d *Daemon) RecvPath(ctx context.Context, path, node string, options FileOptions) (FileSummary, error) {
	var summary FileSummary
	origin := fmt.Sprintf("node %q, label %q", node, options.Label)
	err := prepareDestination(ctx, path, options.Delete)
	if err == nil {
		err = d.meet(ctx, receiverRank, node, options, func(ctx context.Context, t *fileTransfer) (err error) {
			summary, err = t.receive(ctx, path, origin)
			return err
		})
	}
	if err != nil {
		return FileSummary{}, fmt.Errorf("receive from node %q: %w", node, withLeftovers(classify(err), path, origin))
	}
	summary.Notes = append(summary.Notes, noteLeftovers(path, origin)...)
	return summary, nil
}

func (t *fileTransfer) receive(ctx context.Context, path, origin string) (FileSummary, error) {
	var l folder.Listing
	err := t.hear(ctx, listingTag, &l)
	if err != nil {
		return FileSummary{}, err
	}
	arrival, err := folder.Begin(ctx, path, l, folder.Options{Prune: t.options.Delete, Origin: origin})
	if err != nil {
		return FileSummary{}, err
	}
	defer arrival.Close()

	_, _, t.progress.total = l.Totals()
	reused, err := t.findReusable(ctx, l, arrival)
	if err != nil {
		return FileSummary{}, err
	}
	err = t.eachPart(ctx, l, reused, func(ctx context.Context, tag int64, p part, m *meter) error {
		file, err := arrival.Open(l.Entries[p.entry()])
		if err != nil {
			return err
		}
		return cmp.Or(t.recvPart(ctx, tag, sink{file, p, m}), file.Close())
	})
	if err != nil {
		return FileSummary{}, err
	}
	deleted, err := arrival.Commit(ctx)
	if err != nil {
		return FileSummary{}, err
	}

	summary := summarize(l, arrival.Path(), t.started)
	summary.Reused, summary.Deleted = folder.TotalSize(reused), deleted
	_ = t.tell(ctx, receiptTag, true) // the files are in place, whether or not the sender is still there to hear it
	return summary, nil
}

// sink is the payload of a part on its way in.
type sink struct {
	file  *folder.Writer
	part  part
	meter *meter
}

func (s sink) WriteAt(p []byte, offset int64) (int, error) {
	n, err := s.part.access(p, offset, s.file.WriteAt)
	s.meter.note(offset, n)
	return n, err
}

func (s sink) ReadAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

func (t *fileTransfer) recvPart(ctx context.Context, tag int64, into sink) error {
	choose := func(_ []byte, size int64) (payload, error) {
		if size != into.part.size() {
			return nil, fmt.Errorf("%d bytes came where %d were due", size, into.part.size())
		}
		return into, nil
	}
	op := &operation{what: func() string { return "receiving " + into.file.Path() }, receive: &receive{choose: choose}}
	t.group.recv(ctx, op, proto.Recv{Src: t.peer, Tag: tag}, nil)
	<-op.done
	return op.err
}
