package daemon

import (
	"testing"

	"p2pd/internal/vectors"
)

func TestServicesMatchTheirVector(t *testing.T) {
	vectors.Check(t, "services", []byte{forFlows, forGroups, forPeers})
}
