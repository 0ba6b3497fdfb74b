package session

// A member of an elastic job lends the daemon the memory in which its votes outlive that daemon.

import (
	"p2pd/internal/elastic"
	"p2pd/internal/proto"
	"p2pd/internal/shm"
)

// This fails to compile if the state machine needs more than clients lend.
const _ = uint(proto.ElasticRecordSize - elastic.RecordSize)

// voteRecord is an elastic.Record. The control lock guards it.
type voteRecord struct{ mapping *shm.Mapping }

func (s *session) adoptRecord() (*voteRecord, error) {
	mapping, err := s.adoptFile("a member's record", proto.ElasticRecordSize)
	if err != nil {
		return nil, err
	}
	return &voteRecord{mapping}, nil
}

func (r *voteRecord) ReadAt(p []byte, offset int64) (int, error) {
	return r.copy(p, r.mapping.Memory[offset:][:len(p)])
}

func (r *voteRecord) WriteAt(p []byte, offset int64) (int, error) {
	return r.copy(r.mapping.Memory[offset:][:len(p)], p)
}

func (r *voteRecord) copy(to, from []byte) (int, error) {
	err := r.mapping.Check()
	if err == nil {
		err = shm.Copy(to, from)
	}
	if err != nil {
		return 0, err
	}
	return len(to), nil
}

func (r *voteRecord) close() { r.mapping.Close() }
