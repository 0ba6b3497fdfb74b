package observe

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"p2pd/internal/gate"
)

// Scrapers and probes are few and quick.
const (
	maxHTTPConns   = 64
	maxScrapes     = 4
	maxHTTPHeaders = 16 << 10
	httpTimeout    = 10 * time.Second
)

// HTTPServer returns a server of /metrics, and of /healthz and /readyz by the given checks.
func (o *Observer) HTTPServer(healthy, ready func() error, log *slog.Logger) *http.Server {
	registry := prometheus.NewRegistry()
	registry.MustRegister(o.collector, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	scrape := promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, ErrorHandling: promhttp.ContinueOnError})

	routes := http.NewServeMux()
	routes.Handle("GET /metrics", scrape)
	routes.Handle("GET /healthz", probe(healthy))
	routes.Handle("GET /readyz", probe(ready))

	return &http.Server{
		Handler:           routes,
		ConnState:         boundConnections(),
		MaxHeaderBytes:    maxHTTPHeaders,
		ReadHeaderTimeout: httpTimeout,
		ReadTimeout:       httpTimeout,
		WriteTimeout:      httpTimeout,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
}

// boundConnections closes the oldest connection to make room, so that idle ones cannot keep a probe out.
func boundConnections() func(net.Conn, http.ConnState) {
	open := &gate.Gate{Limit: maxHTTPConns}
	var leaves sync.Map
	return func(conn net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			leaves.Store(conn, open.Enter(conn))
		case http.StateClosed:
			stored, _ := leaves.LoadAndDelete(conn)
			if leave, ok := stored.(func() bool); ok {
				leave()
			}
		}
	}
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}
