// Package metrics holds p2pd's Prometheus collectors and their names.
//
// The daemon feeds it: operations as they end, and everything else as a [Snapshot] at each
// scrape. So the data path pays nothing for it, and a link's series go when the link does.
// A [Collector] is safe for concurrent use and starts no goroutine.
package metrics

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
)

// Snapshot is the daemon's state at a scrape.
type Snapshot struct {
	Members, LostMembers, Clients int
	Links                         []Link
}

// Link is one open link.
type Link struct {
	Peer                                                 string
	Tag                                                  int
	Role, Transport, Interface                           string
	SentBytes, SentChunks, ReceivedBytes, ReceivedChunks int64
}

// Collector is a prometheus.Collector.
type Collector struct {
	version                   string
	snapshot                  func() Snapshot
	operations, bytes, errors *prometheus.CounterVec
}

var (
	linkLabels = []string{"peer", "tag", "role", "transport", "interface"}

	buildInfo      = prometheus.NewDesc("p2pd_build_info", "Always 1, labelled with the daemon's version.", []string{"version"}, nil)
	members        = prometheus.NewDesc("p2pd_members", "Nodes that gossip knows, by whether they are live or lost.", []string{"state"}, nil)
	clients        = prometheus.NewDesc("p2pd_clients", "Clients attached to the socket.", nil, nil)
	sentBytes      = prometheus.NewDesc("p2pd_link_sent_bytes_total", "Bytes sent on a link.", linkLabels, nil)
	sentChunks     = prometheus.NewDesc("p2pd_link_sent_chunks_total", "Chunks sent on a link.", linkLabels, nil)
	receivedBytes  = prometheus.NewDesc("p2pd_link_received_bytes_total", "Bytes received on a link.", linkLabels, nil)
	receivedChunks = prometheus.NewDesc("p2pd_link_received_chunks_total", "Chunks received on a link.", linkLabels, nil)
)

// New returns a collector that calls snapshot at each scrape.
func New(version string, snapshot func() Snapshot) *Collector {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	return &Collector{
		version: version, snapshot: snapshot,
		operations: counter("p2pd_operations_total", "Operations that have ended, well or not.", "operation"),
		bytes:      counter("p2pd_operation_bytes_total", "Payload bytes of operations that succeeded.", "operation"),
		errors:     counter("p2pd_operation_errors_total", "Operations that failed.", "operation", "cause"),
	}
}

// Succeeded counts an operation that moved the given payload.
func (c *Collector) Succeeded(operation string, bytes int64) {
	c.operations.WithLabelValues(operation).Inc()
	c.bytes.WithLabelValues(operation).Add(float64(bytes))
}

// Failed counts an operation that failed. Causes must come from a small, fixed set.
func (c *Collector) Failed(operation, cause string) {
	c.operations.WithLabelValues(operation).Inc()
	c.errors.WithLabelValues(operation, cause).Inc()
}

// Describe implements prometheus.Collector.
func (c *Collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{buildInfo, members, clients, sentBytes, sentChunks, receivedBytes, receivedChunks} {
		out <- desc
	}
	c.operations.Describe(out)
	c.bytes.Describe(out)
	c.errors.Describe(out)
}

// Collect implements prometheus.Collector.
func (c *Collector) Collect(out chan<- prometheus.Metric) {
	emit := func(desc *prometheus.Desc, kind prometheus.ValueType, value int64, labels ...string) {
		metric, err := prometheus.NewConstMetric(desc, kind, float64(value), labels...)
		if err != nil {
			metric = prometheus.NewInvalidMetric(desc, err)
		}
		out <- metric
	}
	s := c.snapshot()
	emit(buildInfo, prometheus.GaugeValue, 1, c.version)
	emit(members, prometheus.GaugeValue, int64(s.Members), "live")
	emit(members, prometheus.GaugeValue, int64(s.LostMembers), "lost")
	emit(clients, prometheus.GaugeValue, int64(s.Clients))
	for _, l := range s.Links {
		labels := []string{l.Peer, strconv.Itoa(l.Tag), l.Role, l.Transport, l.Interface}
		emit(sentBytes, prometheus.CounterValue, l.SentBytes, labels...)
		emit(sentChunks, prometheus.CounterValue, l.SentChunks, labels...)
		emit(receivedBytes, prometheus.CounterValue, l.ReceivedBytes, labels...)
		emit(receivedChunks, prometheus.CounterValue, l.ReceivedChunks, labels...)
	}
	c.operations.Collect(out)
	c.bytes.Collect(out)
	c.errors.Collect(out)
}
