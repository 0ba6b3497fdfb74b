package client

// The receiver names the spans that an earlier transfer has left it. Both ends hash those at the same time, one batch of blocks
// after another, and the receiver reuses the blocks whose hashes are the sender's.

import (
	"bytes"
	"context"
	"errors"
	"io"
	"iter"

	"github.com/zeebo/xxh3"

	"p2pd/internal/folder"
)

const (
	// blockSize is what crosses again for a byte that differs.
	blockSize = 256 << 10
	// blocksInBatch takes longer to hash than most round trips.
	blocksInBatch = 1024
	blockHashSize = 16
)

// findReusable is the receiver's side. It returns the spans that need not cross.
func (t *fileTransfer) findReusable(ctx context.Context, l folder.Listing, arrival *folder.Arrival) (reused []folder.Span, err error) {
	kept := arrival.Kept()
	err = t.tell(ctx, keptTag, kept)
	if err != nil || len(kept) == 0 {
		return nil, err
	}

	open := func(entry int) (readCloserAt, error) { return arrival.Open(l.Entries[entry]) }
	for blocks := range batches(kept) {
		own, err := t.hashBlocks(ctx, blocks, open)
		if err != nil {
			return nil, err
		}
		var source []byte
		err = t.hear(ctx, hashesTag, &source)
		if err != nil {
			return nil, err
		}
		if len(source) != len(own) {
			return nil, errors.New("the other end has hashed other blocks")
		}

		for i, block := range blocks {
			if bytes.Equal(own[i*blockHashSize:][:blockHashSize], source[i*blockHashSize:][:blockHashSize]) {
				reused = folder.Append(reused, block)
				t.progress.add(block.Size)
			}
		}
	}
	return reused, t.tell(ctx, reusedTag, reused)
}

// learnReusable is the sender's side.
func (t *fileTransfer) learnReusable(ctx context.Context, source folder.Source) (reused []folder.Span, err error) {
	kept, err := t.hearSpans(ctx, keptTag, source.Listing)
	if err != nil || len(kept) == 0 {
		return nil, err
	}

	open := func(entry int) (readCloserAt, error) { return source.Files[entry].Open() }
	for blocks := range batches(kept) {
		hashes, err := t.hashBlocks(ctx, blocks, open)
		if err != nil {
			return nil, err
		}
		err = t.tell(ctx, hashesTag, hashes)
		if err != nil {
			return nil, err
		}
	}

	reused, err = t.hearSpans(ctx, reusedTag, source.Listing)
	if err != nil {
		return nil, err
	}
	t.progress.add(folder.TotalSize(reused))
	return reused, nil
}

func (t *fileTransfer) hearSpans(ctx context.Context, tag int64, l folder.Listing) (spans []folder.Span, err error) {
	err = t.hear(ctx, tag, &spans)
	if err != nil {
		return nil, err
	}
	return spans, l.CheckSpans(spans)
}

// batches cuts spans into blocks.
func batches(spans []folder.Span) iter.Seq[[]folder.Span] {
	return func(yield func([]folder.Span) bool) {
		var blocks []folder.Span
		for _, s := range spans {
			for offset := s.Offset; offset < s.End(); offset += blockSize {
				if len(blocks) == blocksInBatch {
					if !yield(blocks) {
						return
					}
					blocks = nil
				}
				blocks = append(blocks, folder.Span{Entry: s.Entry, Offset: offset, Size: min(blockSize, s.End()-offset)})
			}
		}
		yield(blocks)
	}
}

// readCloserAt is a file of a listing, at either end.
type readCloserAt interface {
	io.ReaderAt
	io.Closer
}

// hashBlocks returns the hashes end to end.
func (t *fileTransfer) hashBlocks(ctx context.Context, blocks []folder.Span, open func(entry int) (readCloserAt, error)) (hashes []byte, err error) {
	files := openFile[readCloserAt]{open: open}
	defer files.close()
	buffer := make([]byte, blockSize)
	for _, block := range blocks {
		if ctx.Err() != nil {
			return nil, errorFor(codeFor(ctx), "comparing what was kept with the source")
		}
		file, err := files.get(block.Entry)
		if err != nil {
			return nil, err
		}
		_, err = file.ReadAt(buffer[:block.Size], block.Offset)
		if err != nil {
			return nil, err
		}

		hash := xxh3.Hash128(buffer[:block.Size]).Bytes()
		hashes = append(hashes, hash[:]...)
		t.progress.add(0) // it is a sign of life
	}
	return hashes, nil
}

// openFile keeps the last of a listing's files that was used open.
type openFile[F io.Closer] struct {
	open func(entry int) (F, error)

	isOpen bool
	entry  int
	file   F
}

func (o *openFile[F]) get(entry int) (file F, err error) {
	if o.isOpen && o.entry == entry {
		return o.file, nil
	}
	err = o.close()
	if err != nil {
		return file, err
	}
	o.file, err = o.open(entry)
	o.isOpen, o.entry = err == nil, entry
	return o.file, err
}

func (o *openFile[F]) close() error {
	if !o.isOpen {
		return nil
	}
	o.isOpen = false
	return o.file.Close()
}
