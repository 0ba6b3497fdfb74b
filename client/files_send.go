package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/safetensors"
)

// SendPath sends a file or a folder to a [Daemon.RecvPath] on another node, and returns once it is in place there.
// Symbolic links are followed. A .safetensors file is checked, and travels as its tensors.
func (d *Daemon) SendPath(ctx context.Context, path, node string, options FileOptions) (FileSummary, error) {
	l, unlisted := list(path)
	if unlisted != nil {
		options.Timeout = partingTimeout // only to tell a receiver that is waiting already
	}
	var summary FileSummary
	err := d.meet(ctx, senderRank, node, options, func(ctx context.Context, t *fileTransfer) (err error) {
		if unlisted != nil {
			return unlisted
		}
		if err := t.tell(ctx, listingTag, l); err != nil {
			return err
		}
		summary, err = t.eachFile(ctx, l, func(ctx context.Context, tag int64, e listed) error {
			return t.sendFile(ctx, tag, filepath.Join(path, string(e.Path)), e.Size)
		})
		if err == nil {
			err = t.hear(ctx, receiptTag, new(bool))
		}
		summary.Path, summary.Elapsed = path, time.Since(t.started)
		return err
	})
	if err = cmp.Or(unlisted, err); err != nil {
		return FileSummary{}, fmt.Errorf("send to node %q: %w", node, err)
	}
	return summary, nil
}

func list(path string) (listing, error) {
	absolute, err := filepath.Abs(path)
	l := listing{Name: []byte(filepath.Base(absolute))}
	if err == nil {
		err = l.add(path, "", nil)
	}
	l.Folder = err == nil && l.Entries[0].Folder
	return l, err
}

func (l *listing) add(root, relative string, parents []fs.FileInfo) error {
	path := filepath.Join(root, relative)
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return err
	case len(l.Entries) >= maxFiles:
		return &failure{ErrLimit, fmt.Sprintf("%s holds more than %d files", root, maxFiles)}
	case info.Mode().IsRegular():
		source, err := openSource(path)
		if err != nil {
			return err
		}
		l.Entries = append(l.Entries, listed{Path: []byte(relative), Size: source.info.Size(), Mode: info.Mode().Perm(), Tensors: source.tensors})
		return source.file.Close()
	case !info.IsDir():
		return fmt.Errorf("%s is neither a file nor a folder", path)
	case slices.ContainsFunc(parents, func(parent fs.FileInfo) bool { return os.SameFile(parent, info) }):
		return fmt.Errorf("%s is a link to a folder that holds it", path)
	}
	l.Entries = append(l.Entries, listed{Path: []byte(relative), Folder: true, Mode: info.Mode().Perm()})
	children, err := os.ReadDir(path)
	for _, child := range children {
		if err == nil && !strings.HasPrefix(child.Name(), draftPrefix) {
			err = l.add(root, filepath.Join(relative, child.Name()), append(parents, info))
		}
	}
	return err
}

// source is a file on its way out.
type source struct {
	file        *os.File
	info        fs.FileInfo
	description description
	tensors     int
	advance     func(bytes int)
}

func openSource(path string) (*source, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	s := &source{file: file}
	if s.info, err = file.Stat(); err == nil {
		err = s.describe()
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return s, nil
}

func (s *source) describe() error {
	if n, _ := s.file.ReadAt(make([]byte, 1), s.info.Size()); n > 0 {
		return fmt.Errorf("%s holds more than its stated size: it is growing, or is not an ordinary file", s.file.Name())
	}
	s.description = description{Entries: []entry{plainEntry("", s.info.Size())}}
	if !strings.EqualFold(filepath.Ext(s.file.Name()), ".safetensors") {
		return nil
	}
	header, tensors, err := safetensors.Index(s.file, s.info.Size())
	if err != nil {
		return fmt.Errorf("%s is not a valid safetensors file: %w", s.file.Name(), err)
	}
	typed := description{Batch: true, Entries: []entry{plainEntry("__metadata__", header)}}
	for _, t := range tensors {
		typed.Entries = append(typed.Entries, entry{t.Name, "", t.DType, t.Shape, t.Size})
	}
	s.tensors = len(tensors)
	if _, err := typed.encode(); err == nil { // an index too long to describe still crosses, as bytes
		s.description = typed
	}
	return nil
}

func (s *source) ReadAt(p []byte, offset int64) (int, error) {
	n, err := s.file.ReadAt(p, offset)
	if now, _ := s.file.Stat(); now == nil || now.Size() != s.info.Size() || !now.ModTime().Equal(s.info.ModTime()) {
		return 0, changed(s.file.Name())
	}
	s.advance(n)
	return n, err
}

func (s *source) WriteAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }

func changed(path string) error { return fmt.Errorf("%s changed while it was being sent", path) }

func (t *fileTransfer) sendFile(ctx context.Context, tag int64, path string, size int64) error {
	s, err := openSource(path)
	if err != nil {
		return err
	}
	defer s.file.Close()
	if s.info.Size() != size {
		return changed(path)
	}
	s.advance = t.advance
	op := &operation{what: func() string { return "sending " + path }, payload: s}
	t.group.send(ctx, op, proto.Send{Dst: t.peer, Tag: tag, Size: size}, s.description, nil)
	<-op.done
	return op.err
}
