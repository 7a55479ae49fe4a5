package sdks;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.HttpURLConnection;
import java.net.URI;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Base64;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;

/** The broker that scenario.py starts. The cases share its clock, so they run one at a time. */
final class Broker {
  static final Duration PATIENCE = Duration.ofSeconds(30);
  static final URI URL = URI.create(setting("BROKER_URL"));
  static final String KEY_NAME = setting("BROKER_KEY_NAME");
  static final String KEY_SECRET = setting("BROKER_KEY_SECRET");

  private static final AtomicInteger NAMES = new AtomicInteger();

  static String setting(String name) {
    return Objects.requireNonNull(System.getenv(name), name + " is not set: run `make test-sdks`");
  }

  static String uniqueName() {
    return "java-" + NAMES.incrementAndGet();
  }

  static void advance(Duration by) {
    post(URL + "/v1/testing/advance?seconds=" + by.toSeconds(), "");
  }

  /** Ends the broker with "stop" or "kill", and returns once it serves again. */
  static void restart(String how) {
    post(setting("BROKER_RESTART_URL") + "/" + how, "");
  }

  static void post(String url, String json) {
    try {
      var request = (HttpURLConnection) URI.create(url).toURL().openConnection();
      var key = Base64.getEncoder().encodeToString((KEY_NAME + ":" + KEY_SECRET).getBytes(UTF_8));
      request.setRequestProperty("Authorization", "Basic " + key);
      request.setRequestProperty("Content-Type", "application/json");
      request.setRequestProperty("Connection", "close");
      request.setDoOutput(true);
      request.getOutputStream().write(json.getBytes(UTF_8));
      assertTrue(request.getResponseCode() < 300, url + ": " + request.getResponseMessage());
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  /** Waits for what a handler on another thread has seen. */
  static <T> List<T> take(BlockingQueue<T> seen, int count) throws InterruptedException {
    var taken = new ArrayList<T>();
    while (taken.size() < count) {
      var next = seen.poll(PATIENCE.toSeconds(), TimeUnit.SECONDS);
      taken.add(Objects.requireNonNull(next, () -> "nothing came after " + taken));
    }
    return taken;
  }
}
