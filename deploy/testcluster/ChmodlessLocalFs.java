package org.apache.hadoop.fs.local; // LocalFs has no public constructor.

import java.io.File;
import java.io.IOException;
import java.net.URI;
import java.net.URISyntaxException;
import java.nio.file.Files;
import java.nio.file.attribute.PosixFilePermissions;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.FsPermission;

/**
 * Sets permissions with a system call, as Hadoop's native library does. The jars from Maven lack that library, and
 * without it a NodeManager starts a chmod process for each of the thousands of files in a packed environment.
 */
public class ChmodlessLocalFs extends LocalFs {
    public ChmodlessLocalFs(URI uri, Configuration conf) throws IOException, URISyntaxException {
        super(uri, conf);
    }

    public void setPermission(Path file, FsPermission permission) throws IOException {
        if (permission.getStickyBit()) {
            super.setPermission(file, permission);
        } else {
            Files.setPosixFilePermissions(
                new File(file.toUri().getPath()).toPath(), PosixFilePermissions.fromString(permission.toString()));
        }
    }
}
