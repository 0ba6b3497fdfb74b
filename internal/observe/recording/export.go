package recording

// An export is made as fast as its client asks for pages, so the daemon never holds the text of a trace, or writes a file.

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"slices"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/observe/profile"
	"p2pd/internal/proto"
)

const (
	maxExports = 16
	pageSize   = 512 << 10
	// readerTimeout ends an export whose client has stopped asking.
	readerTimeout = 30 * time.Second
)

var errExportEnded = proto.Errorf(proto.Aborted, "the export was not read for %v, and has been given up", readerTimeout)

type exportKey struct{ client, id uint64 }

// export is a writer that waits for its client.
type export struct {
	id     uint64
	ctx    context.Context
	cancel context.CancelFunc
	pages  chan page
	file   string // the one being written, which only the writing goroutine uses
}

// page is part of a file, or last of all, the nodes' statuses.
type page struct {
	result proto.ProfileResult
	err    error
}

// export begins an export, and returns its first page.
func (c *Controller) export(ctx context.Context, client Client, r *run, targets []*target, request proto.ProfileRequest) (proto.ProfileResult, error) {
	formats := []string{proto.FormatPerfetto, proto.FormatHTA, proto.FormatSummary}
	if !slices.Contains(formats, request.Format) {
		return proto.ProfileResult{}, proto.Errorf(proto.Invalid, "there is no format %.64q: use perfetto or hta", request.Format)
	}
	if request.QueueLimit < 0 {
		return proto.ProfileResult{}, proto.Errorf(proto.Invalid, "a queue's limit is a number from 1")
	}

	e, err := c.openExport(client)
	if err != nil {
		return proto.ProfileResult{}, err
	}
	key := exportKey{client.ID, e.id}
	c.workers.Go(func() {
		defer c.closeExport(key)
		statuses, err := r.render(e, targets, request)
		_ = e.send(page{proto.ProfileResult{Nodes: statuses}, err}) // Nobody is left to tell if this fails.
	})
	return c.nextPage(ctx, key)
}

func (c *Controller) openExport(client Client) (*export, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.exports) >= maxExports {
		return nil, proto.Errorf(proto.Limit, "this daemon is exporting %d recordings, which is the limit", maxExports)
	}

	c.lastID++
	e := &export{id: c.lastID, pages: make(chan page)}
	e.ctx, e.cancel = context.WithCancel(client.Context)
	c.exports[exportKey{client.ID, e.id}] = e
	return e, nil
}

func (c *Controller) closeExport(key exportKey) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.exports[key].cancel()
	delete(c.exports, key)
}

func (c *Controller) findExport(key exportKey) *export {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.exports[key]
}

func (c *Controller) abandon(key exportKey) {
	if e := c.findExport(key); e != nil {
		e.cancel()
	}
}

func (c *Controller) nextPage(ctx context.Context, key exportKey) (proto.ProfileResult, error) {
	e := c.findExport(key)
	if e == nil {
		return proto.ProfileResult{}, errExportEnded
	}

	select {
	case next := <-e.pages:
		return next.result, next.err
	case <-ctx.Done():
		e.cancel()
		return proto.ProfileResult{}, ctx.Err()
	case <-e.ctx.Done():
		return proto.ProfileResult{}, errExportEnded
	}
}

// render gathers the records, and writes them to the export in the format that was asked for.
func (r *run) render(e *export, targets []*target, request proto.ProfileRequest) ([]proto.RecordingStatus, error) {
	bytes := min(r.settings.Bytes*int64(len(targets)), maxGathered)
	if err := r.controller.gathering.Acquire(e.ctx, bytes); err != nil {
		return nil, err
	}
	defer r.controller.gathering.Release(bytes)

	capture, err := r.gather(e.ctx, targets, request.Drain)
	if err != nil {
		return nil, err
	}

	buffered := bufio.NewWriterSize(e, pageSize)
	create := func(name string) io.Writer {
		_ = buffered.Flush() // It keeps the error.
		e.file = name
		return buffered
	}
	switch request.Format {
	case proto.FormatPerfetto:
		err = capture.WriteChrome(create(profile.TraceFile))
	case proto.FormatHTA:
		err = capture.WriteHTA(create)
	case proto.FormatSummary:
		summary := capture.Summary(cmp.Or(request.QueueLimit, proto.MaxOperations))
		err = json.NewEncoder(create("summary.json")).Encode(summary)
	}
	return capture.Nodes(), cmp.Or(err, buffered.Flush())
}

func (e *export) Write(data []byte) (int, error) {
	for part := range slices.Chunk(data, pageSize) {
		next := page{result: proto.ProfileResult{ID: e.id, File: e.file, Data: slices.Clone(part)}}
		if err := e.send(next); err != nil {
			return 0, err
		}
	}
	return len(data), nil
}

// send waits for the client to take a page, and ends the export if it does not.
func (e *export) send(next page) error {
	if err := e.ctx.Err(); err != nil {
		return err
	}

	late, stop := awake.After(readerTimeout)
	defer stop()
	select {
	case e.pages <- next:
		return nil
	case <-late:
		e.cancel()
	case <-e.ctx.Done():
	}
	return e.ctx.Err()
}
