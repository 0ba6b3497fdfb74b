package peer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// pageSize keeps small messages from waiting long behind a page.
	pageSize = 256 << 10
	// pagesInFlight keeps a long path busy with one blob.
	pagesInFlight = 4
	// maxOpenPages keeps the pages of many blobs well within maxBacklog.
	maxOpenPages = 16
	// defaultPageTimeout allows for a slow link that a job is using too.
	defaultPageTimeout = 30 * time.Second
)

var errChanged = errors.New("it has not sent the bytes that it announced")

// Blob is a kind of question Q whose answer is bytes of any length.
//
// The answering node keeps no state: each page is a question of its own. So one question must always name the same bytes.
type Blob[Q any] struct {
	// Name identifies the topic on the wire.
	Name string
	// Timeout bounds the wait for each page. The default is 30 seconds.
	Timeout time.Duration
	// FailFast is as in a [Topic].
	FailFast bool
}

// Content is the bytes of a blob. A [bytes.Reader] will do.
type Content interface {
	io.ReaderAt
	Size() int64
}

// Serve makes the exchange answer with what open returns. It calls open for every page, and handles errors as [Topic.Serve] does.
func (b Blob[Q]) Serve(e *Exchange, open func(asker string, question Q) (Content, error)) {
	e.register(b.Name, handler{answer: func(_ context.Context, asker string, m message) (message, error) {
		var question Q
		if err := json.Unmarshal(m.body, &question); err != nil {
			return message{}, err
		}

		content, err := open(asker, question)
		if err != nil {
			return message{}, err
		}
		size := content.Size()
		if m.offset < 0 || m.offset > size {
			return message{}, errChanged
		}

		page := make([]byte, min(pageSize, size-m.offset))
		_, err = io.ReadFull(io.NewSectionReader(content, m.offset, size-m.offset), page)
		return message{size: size, body: page}, err
	}})
}

// Download gets a blob from a node. Before it allocates, it gives the size to admit, which must refuse one that is too large.
func (b Blob[Q]) Download(ctx context.Context, e *Exchange, node string, question Q, admit func(size int64) error) ([]byte, error) {
	m, err := newQuestion(b.Name, question)
	if err != nil {
		return nil, err
	}
	p := policy{timeout: cmp.Or(b.Timeout, defaultPageTimeout), maxOpen: maxOpenPages, failFast: b.FailFast, idempotent: true}

	first, err := e.ask(ctx, node, m, p)
	if err != nil {
		return nil, err
	}
	if !first.isPageOf(first.size, 0) {
		return nil, &Error{Node: node, Cause: errChanged}
	}
	if err := admit(first.size); err != nil {
		return nil, err
	}
	whole := make([]byte, first.size)
	copy(whole, first.body)

	pages, pagesCtx := errgroup.WithContext(ctx)
	pages.SetLimit(pagesInFlight)
	for offset := int64(pageSize); offset < first.size && pagesCtx.Err() == nil; offset += pageSize {
		next := m
		next.offset = offset
		pages.Go(func() error {
			page, err := e.ask(pagesCtx, node, next, p)
			if err != nil {
				return err
			}
			if !page.isPageOf(first.size, offset) {
				return &Error{Node: node, Cause: errChanged}
			}
			copy(whole[offset:], page.body)
			return nil
		})
	}
	if err := cmp.Or(pages.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	return whole, nil
}

// isPageOf reports whether an answer is the whole page at that offset in a blob of that size.
func (m message) isPageOf(size, offset int64) bool {
	return m.size == size && int64(len(m.body)) == min(pageSize, size-offset)
}
