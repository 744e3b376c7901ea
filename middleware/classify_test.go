package middleware_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	backoff4 "github.com/cenkalti/backoff/v4"
	backoff5 "github.com/cenkalti/backoff/v5"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
)

var errDown = errors.New("the dependency is down")

type refundError struct{ error }

func (e refundError) Unwrap() error { return e.error }

func permanent(rule string) middleware.Verdict {
	return middleware.Verdict{Class: deadletter.ClassPermanent, Rule: rule}
}

func transient(rule string, after time.Duration) middleware.Verdict {
	return middleware.Verdict{Class: deadletter.ClassTransient, Rule: rule, RetryAfter: after}
}

func TestClassify(t *testing.T) {
	errGone := errors.New("gone")
	wrap := func(err error) error { return fmt.Errorf("charging: %w", err) }
	rules := []middleware.Rule{
		middleware.PermanentIf(errGone), middleware.PermanentIfType[refundError](),
		{Name: "schema registry", Class: deadletter.ClassTransient, Match: func(err error) bool { return errors.Is(err, os.ErrNotExist) }},
	}
	for name, c := range map[string]struct {
		err  error
		want middleware.Verdict
	}{
		"plain":                {errDown, transient("default", 0)},
		"wrapped mark":         {wrap(middleware.Permanent(errDown)), permanent("marked")},
		"outermost mark":       {middleware.Transient(wrap(middleware.Permanent(errDown))), transient("marked", 0)},
		"mark over rule":       {middleware.RetryAfter(errGone, time.Minute), transient("marked", time.Minute)},
		"negative wait":        {middleware.RetryAfter(errDown, -1), transient("marked", 0)},
		"backoff v4":           {wrap(backoff4.Permanent(errDown)), permanent("marked")},
		"backoff v5":           {backoff5.Permanent(errDown), permanent("marked")},
		"rule":                 {wrap(errGone), permanent("gone")},
		"rule by type":         {wrap(refundError{errDown}), permanent("middleware_test.refundError")},
		"rule over built-in":   {middleware.BadPayload(os.ErrNotExist), transient("schema registry", 0)},
		"bad payload":          {middleware.BadPayload(errDown), permanent("bad payload")},
		"panic":                {&middleware.PanicError{Value: context.DeadlineExceeded}, permanent("panic")},
		"deadline":             {wrap(context.DeadlineExceeded), transient("timeout", 0)},
		"refused":              {&net.OpError{Op: "dial", Err: os.NewSyscallError("connect", syscall.ECONNREFUSED)}, transient("connection", 0)},
		"cancelled":            {context.Canceled, transient("default", 0)},
		"a dependency's JSON":  {json.Unmarshal([]byte("<html>"), new(int)), transient("default", 0)},
		"no rows":              {sql.ErrNoRows, transient("default", 0)},
		"all parts permanent":  {errors.Join(errGone, middleware.Permanent(errDown)), permanent("gone")},
		"one part can heal":    {wrap(errors.Join(middleware.Permanent(errDown), errDown, errGone)), transient("default", 0)},
		"longest wait":         {errors.Join(middleware.RetryAfter(errDown, 1), errGone, middleware.RetryAfter(errDown, 9)), transient("marked", 9)},
		"mark over joined":     {middleware.Permanent(errors.Join(errDown, errDown)), permanent("marked")},
		"wrapper over joined":  {refundError{errors.Join(errDown, errDown)}, permanent("middleware_test.refundError")},
		"several failed rules": {middleware.BadPayload(errors.Join(errDown, errDown)), permanent("bad payload")},
	} {
		rig.Equal(t, name, middleware.Classify(c.err, rules...), c.want)
	}
}

func TestMarksKeepNilAndTheCause(t *testing.T) {
	for _, mark := range []func(error) error{
		middleware.Permanent, middleware.Transient, middleware.BadPayload,
		func(err error) error { return middleware.RetryAfter(err, 1) },
		func(err error) error { return middleware.GRPCStatus(uint32(0), err) },
	} {
		rig.Equal(t, "marked nil", mark(nil), nil)
		rig.Equal(t, "cause", errors.Is(mark(errDown), errDown) && mark(errDown).Error() == errDown.Error(), true)
	}
}

func TestHTTPStatus(t *testing.T) {
	status := func(code int, retryAfter string) error {
		return middleware.HTTPStatus(&http.Response{
			StatusCode: code, Header: http.Header{"Retry-After": {retryAfter}},
			Request: httptest.NewRequestWithContext(t.Context(), http.MethodPost, "https://app:hunter2@bank.example/charge?key=hunter2", nil),
		})
	}
	rig.Equal(t, "200 and 304", errors.Join(status(200, ""), status(304, "")), nil)
	rig.Equal(t, "404", middleware.Classify(status(404, "5")), permanent("http 404"))
	rig.Equal(t, "501", middleware.Classify(status(501, "")), permanent("http 501"))
	rig.Equal(t, "429", middleware.Classify(status(429, "30")), transient("http 429", 30*time.Second))
	rig.Equal(t, "503", middleware.Classify(status(503, "soon")), transient("http 503", 0))
	inAnHour := middleware.Classify(status(503, time.Now().Add(time.Hour).UTC().Format(http.TimeFormat))).RetryAfter
	rig.Equal(t, "a date", inAnHour.Round(10*time.Minute), time.Hour)
	rig.Equal(t, "the URL's secrets are shown", strings.Contains(status(500, "").Error(), "hunter2"), false)
}

func TestGRPCStatus(t *testing.T) {
	type code uint32
	rig.Equal(t, "InvalidArgument", middleware.Classify(middleware.GRPCStatus(code(3), errDown)), permanent("grpc 3"))
	rig.Equal(t, "Unavailable", middleware.Classify(middleware.GRPCStatus(code(14), errDown)), transient("grpc 14", 0))
}
