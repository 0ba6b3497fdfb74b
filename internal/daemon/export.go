package daemon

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

type exportKey struct {
	session *session
	id      uint64
}

type page struct {
	proto.ProfileResult
	err error
}

func (s *session) export(ctx context.Context, p *profiling, nodes []*profiled, request proto.ProfileRequest) (proto.ProfileResult, error) {
	if !slices.Contains([]string{proto.FormatPerfetto, proto.FormatHTA, proto.FormatSummary}, request.Format) {
		return proto.ProfileResult{}, proto.Errorf(proto.Invalid, "there is no format %.64q: use perfetto or hta", request.Format)
	}
	if request.QueueLimit < 0 {
		return proto.ProfileResult{}, proto.Errorf(proto.Invalid, "a queue's limit is a number from 1")
	}
	d := s.daemon
	d.mu.Lock()
	if len(d.exports) >= maxExports {
		d.unlock()
		return proto.ProfileResult{}, proto.Errorf(proto.Limit, "this daemon is exporting %d recordings, which is the limit", maxExports)
	}
	key := exportKey{s, d.newID()}
	out := &pager{id: key.id, pages: make(chan page)}
	out.ctx, out.cancel = context.WithCancel(s.ctx)
	d.exports[key] = out
	d.offload(func() {
		defer out.cancel()
		if statuses, err := p.render(out, nodes, request); out.err == nil {
			out.send(page{proto.ProfileResult{Nodes: statuses}, err})
		}
	}, func() { delete(d.exports, key) })
	d.unlock()
	return s.nextPage(ctx, key.id)
}

func (s *session) findExport(id uint64) *pager {
	s.daemon.mu.Lock()
	defer s.daemon.unlock()
	return s.daemon.exports[exportKey{s, id}]
}

func (s *session) nextPage(ctx context.Context, id uint64) (proto.ProfileResult, error) {
	if w := s.findExport(id); w != nil {
		select {
		case next := <-w.pages:
			return next.ProfileResult, next.err
		case <-ctx.Done():
			w.abandon()
		case <-w.ctx.Done():
		}
	}
	return proto.ProfileResult{}, proto.Errorf(proto.Aborted, "the export was not read for %v, and has been given up", readerTimeout)
}

func (p *profiling) render(out *pager, nodes []*profiled, request proto.ProfileRequest) ([]proto.RecordingStatus, error) {
	weight := min(p.order.Bytes*int64(len(nodes)), maxGathered)
	if err := p.daemon.gathering.Acquire(out.ctx, weight); err != nil {
		return nil, err
	}
	defer p.daemon.gathering.Release(weight)
	capture, err := p.gather(out.ctx, nodes, request.Drain)
	if err != nil {
		return nil, err
	}
	buffered := bufio.NewWriterSize(out, pageSize)
	create := func(name string) io.Writer {
		_ = buffered.Flush() // it keeps the error
		out.file = name
		return buffered
	}
	switch request.Format {
	case proto.FormatPerfetto:
		err = capture.WriteChrome(create(profile.TraceFile))
	case proto.FormatHTA:
		err = capture.WriteHTA(create)
	default:
		err = json.NewEncoder(create("summary.json")).Encode(capture.Summary(cmp.Or(request.QueueLimit, proto.MaxOperations)))
	}
	return capture.Nodes(), cmp.Or(err, buffered.Flush())
}

// pager is a writer that waits for the client.
type pager struct {
	ctx    context.Context
	id     uint64
	cancel context.CancelFunc
	pages  chan page
	file   string
	err    error
}

func (w *pager) Write(data []byte) (int, error) {
	for part := range slices.Chunk(data, pageSize) {
		if w.send(page{ProfileResult: proto.ProfileResult{ID: w.id, File: w.file, Data: slices.Clone(part)}}); w.err != nil {
			return 0, w.err
		}
	}
	return len(data), nil
}

func (w *pager) send(next page) {
	late, stop := awake.After(readerTimeout)
	defer stop()
	select {
	case w.pages <- next:
	case <-w.ctx.Done():
		w.err = w.ctx.Err()
	case <-late:
		w.err = context.DeadlineExceeded
	}
}

// abandon may be called on an export that has ended, which is nil.
func (w *pager) abandon() {
	if w != nil {
		w.cancel()
	}
}
