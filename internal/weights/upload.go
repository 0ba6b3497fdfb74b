package weights

import (
	"fmt"

	"p2pd/internal/proto"
)

// Upload is a request that is too long for one frame. The client writes it as it would a draft.
type Upload struct {
	store *Store
	allowance
	text []byte // its capacity is the size that was announced
}

// Upload reserves the memory that a request of this size takes once it is decoded.
func (s *Store) Upload(size int64) (*Upload, error) {
	if size <= 0 || size > proto.MaxDescription {
		return nil, proto.Errorf(proto.Limit, "a request has 1 byte to %d MiB, not %d bytes", proto.MaxDescription>>20, size)
	}
	u := &Upload{store: s}
	if err := s.chargeDescription(&u.allowance, size); err != nil {
		return nil, err
	}
	u.text = make([]byte, 0, size)
	return u, nil
}

// Move appends p.
func (u *Upload) Move(p []byte, offset int64) error {
	if offset != int64(len(u.text)) || len(p) > cap(u.text)-len(u.text) {
		return fmt.Errorf("%d bytes at offset %d do not continue a request that has %d of %d", len(p), offset, len(u.text), cap(u.text))
	}
	u.text = append(u.text, p...)
	return nil
}

// Release gives the memory back to the store.
func (u *Upload) Release() { u.store.giveBack(&u.allowance) }
