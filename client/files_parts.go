package client

import (
	"cmp"
	"context"
	"io"
	"math"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"p2pd/internal/folder"
)

const (
	// partSize bounds a message, since one that a daemon's restart interrupts starts over.
	partSize = 64 << 20

	// partsInFlight hides round trips when files are small.
	partsInFlight = 16
	// sendAhead bounds the bytes of a sender's parts that it has yet to copy. So a large part starts while the last ones are
	// still on their way, which keeps the links busy, and few are under way at once.
	sendAhead = 2 * partSize
)

// part is the spans of one file that cross as one message, end to end.
type part []folder.Span

// cutParts gives both ends the same messages for the same spans.
func cutParts(spans []folder.Span) (parts []part) {
	var room int64
	for _, s := range spans {
		if len(parts) > 0 && parts[len(parts)-1].entry() != s.Entry {
			room = 0
		}
		for s.Size > 0 {
			if room == 0 {
				parts = append(parts, nil)
				room = partSize
			}
			size := min(s.Size, room)
			last := &parts[len(parts)-1]
			*last = append(*last, folder.Span{Entry: s.Entry, Offset: s.Offset, Size: size})
			room -= size
			s.Offset += size
			s.Size -= size
		}
	}
	return parts
}

func (p part) entry() int  { return p[0].Entry }
func (p part) size() int64 { return folder.TotalSize(p) }

// access reads or writes the file for the message's bytes at offset.
func (p part) access(buffer []byte, offset int64, file func([]byte, int64) (int, error)) (n int, err error) {
	for _, s := range p {
		if offset >= s.Size {
			offset -= s.Size
			continue
		}
		length := int(min(int64(len(buffer)-n), s.Size-offset))
		_, err = file(buffer[n:][:length], s.Offset+offset)
		if err != nil {
			return n, err
		}
		n += length
		if n == len(buffer) {
			return n, nil
		}
		offset = 0
	}
	return n, io.ErrUnexpectedEOF
}

// eachPart moves all of the listing's files but the spans that are reused, several parts at a time. The first to fail cancels the rest.
func (t *fileTransfer) eachPart(ctx context.Context, l folder.Listing, reused []folder.Span, move func(context.Context, int64, part, *meter) error) error {
	moving, working := errgroup.WithContext(ctx)
	moving.SetLimit(partsInFlight)
	window := semaphore.NewWeighted(math.MaxInt64)
	if t.peer == receiverRank {
		window = semaphore.NewWeighted(sendAhead)
	}
	for tag, p := range cutParts(l.Without(reused)) {
		m := &meter{progress: t.progress, size: p.size(), release: window.Release}
		if window.Acquire(working, m.size) != nil {
			return cmp.Or(moving.Wait(), ctx.Err())
		}
		moving.Go(func() error {
			err := move(working, int64(tag), p, m)
			if err == nil {
				m.delivered()
			}
			return err
		})
	}
	return moving.Wait()
}
